# One pod on each of four nodes. Set the image, and the number of nodes in its three places.
# The verdict is at the end of pod 0's log:
#   kubectl logs -l job-name=sturdyloader,batch.kubernetes.io/job-completion-index=0 --tail=-1
apiVersion: v1
kind: Service
metadata:
  name: sturdyloader
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: sturdyloader
---
apiVersion: batch/v1
kind: Job
metadata:
  name: sturdyloader
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimitPerIndex: 0
  activeDeadlineSeconds: 1800
  template:
    spec:
      subdomain: sturdyloader
      restartPolicy: Never
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  job-name: sturdyloader
      containers:
        - name: stress
          image: YOUR_TRAINING_IMAGE_WITH_STURDYLOADER
          command: [sturdyloader, stress, --quick, --compare]
          env:
            - name: WORLD_SIZE
              value: "4"
            - name: MASTER_ADDR
              value: sturdyloader-0.sturdyloader
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          resources:
            limits:
              cpu: "8"
              memory: 16Gi
