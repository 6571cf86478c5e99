# Twenty actors. Push the Dockerfile's image, put its name below, and then:
#
#     kubectl create secret generic sparrow-hub --from-file=actor.url
#     kubectl apply -f examples/fleet/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sparrow-actor
spec:
  replicas: 20
  selector:
    matchLabels: {app: sparrow-actor}
  template:
    metadata:
      labels: {app: sparrow-actor}
    spec:
      automountServiceAccountToken: false
      # An eviction or a node's shutdown sends SIGTERM. Spot nodes give about 30 s.
      terminationGracePeriodSeconds: 20
      # Add your cloud's nodeSelector and tolerations for spot nodes here.
      containers:
        - name: actor
          image: sparrow-actor
          # The pods reach one another, so each delta comes to the cluster once.
          args: [--region=kubernetes, "--relay=0.0.0.0:0", --replicas=1]
          resources:
            requests: {cpu: 3, memory: 28Gi}
            limits: {nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /healthz, port: 7401}
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: 7401}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: 7401}
            timeoutSeconds: 10
          volumeMounts:
            - {name: hub, mountPath: /run/sparrow, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: hub
          secret: {secretName: sparrow-hub, optional: true, defaultMode: 0400}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
